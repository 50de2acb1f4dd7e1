"""The public operations. They check their arguments and choose a back end."""

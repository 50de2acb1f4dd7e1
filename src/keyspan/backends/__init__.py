"""The back ends. `contract` says what each must do; each is imported when it is first used."""

import os

# The process that imported keyspan. In a fork of it, OpenMP's threads are gone.
FIRST_PROCESS = os.getpid()

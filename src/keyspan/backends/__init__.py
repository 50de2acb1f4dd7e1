"""The back ends. `contract` says what each must do; each is imported when it is first used."""

import os

FIRST_PROCESS = os.getpid()  # which imported keyspan. In a fork of it, OpenMP's threads are gone

"""The process that imported keyspan. In a fork of it, OpenMP's threads are gone."""

import os

FIRST_PROCESS = os.getpid()

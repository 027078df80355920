"""Stands in for DeepEP wherever this folder is on the path."""

import sys

import ferry.ep

sys.modules[__name__] = ferry.ep

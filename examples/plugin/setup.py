import os
import sys

from setuptools import setup

from kernel_loader.packaging import setup_options

sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))

from squared_relu import EXTENSIONS

setup(**setup_options(EXTENSIONS))

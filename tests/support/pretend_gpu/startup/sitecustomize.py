"""Python runs this first in every process that has this folder on its path."""

import pretend_gpu

pretend_gpu.install()

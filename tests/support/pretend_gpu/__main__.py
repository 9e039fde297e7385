import os
import sys

from pretend_gpu import environment

os.execvpe(sys.argv[1], sys.argv[1:], os.environ | environment())

"""`python -m moe_kernels.recipes`, which is the form that torchrun needs."""

import sys

from moe_kernels.recipes.cli import main

sys.exit(main())

"""The two FP8 matmuls on the Gluon kernel's pipeline, producers and stores, with a main loop of their own."""

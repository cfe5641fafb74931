"""The processes that torchrun starts for one run: how they meet, talk, sum gradients and watch each other."""

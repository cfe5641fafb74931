"""The places in which a tensor can live: RAM, shared RAM, a file or the GPU."""

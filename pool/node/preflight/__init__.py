"""Checks that the GPUs and the PCIe fabric between them work: it gathers evidence, then judges it."""

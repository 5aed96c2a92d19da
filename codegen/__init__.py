"""From the graph IR to code: fusion, lowering to a program, and the printers of host Python, C and Triton."""

"""The three IRs: `graph` (what is computed), `kernel` (one fused loop nest) and `program` (buffers and host steps)."""

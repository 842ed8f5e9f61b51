"""Learned summaries: MOPED, the IMNN, and compressors trained over the prior."""

"""The torch engine: the physics of 21cmFAST's `simple` template, on any device."""

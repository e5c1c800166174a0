"""Takes GPUs from a LIQID chassis, through the API that LIQID's SDK 3.4 uses. It has met only the tests' mock."""

"""`freeze`: a copy of a model for inference alone, with folded and packed weights."""

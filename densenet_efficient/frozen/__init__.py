"""`freeze`: a copy of a model for inference only, with folded and packed weights."""

"""The benchmark masks, the documents that they are made over, and the cases built on them."""

"""Using trained parameters: on token ids in `engine`, on text in `translator`."""

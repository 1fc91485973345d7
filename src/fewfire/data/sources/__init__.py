"""Lists a data set's recordings, with their classes, groups and splits. Nothing here encodes them."""

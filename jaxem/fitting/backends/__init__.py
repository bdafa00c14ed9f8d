"""Where the data and the runs of a fit are held: one device, a mesh or a stream."""

//! A mount with several paths to its volume.

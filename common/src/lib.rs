//! What both ends of farblock share.

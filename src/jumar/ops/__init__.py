"""What a back end provides: operators with their plain-torch reference, graphs, and the device itself."""

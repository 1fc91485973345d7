"""What training leaves in a folder, and how it is loaded, used and resumed."""

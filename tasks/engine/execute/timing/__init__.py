"""Times a program, and says where the time goes."""

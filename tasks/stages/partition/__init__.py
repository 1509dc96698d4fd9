"""The partition stage: brings the program to the target's precision, and plans its delegates."""

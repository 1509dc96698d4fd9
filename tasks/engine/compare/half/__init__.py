"""What a core with fp16 arithmetic does differently: it adds in fp16, and has no subnormals."""

"""Records a model's forward and backward pass as a program, and calls Python back from one."""

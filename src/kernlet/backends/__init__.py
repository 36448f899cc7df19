"""Back ends compile IR, allocate memory and launch kernels. None of them names an operator."""

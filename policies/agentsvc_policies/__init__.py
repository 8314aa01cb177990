"""The policy model, its composition and its compilers. Nothing in this package does I/O."""

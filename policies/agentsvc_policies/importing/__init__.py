"""Other tools' rules as policies. What cannot be carried over exactly stops the import."""

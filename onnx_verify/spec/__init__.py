"""What is asked: input regions, output conditions, VNN-LIB, text and synonyms."""

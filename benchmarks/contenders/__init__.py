"""One module per library, each written as its own performance guide advises."""

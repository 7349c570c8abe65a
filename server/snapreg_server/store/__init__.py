"""All SQL. The rules call these functions and never see a statement or a dialect."""

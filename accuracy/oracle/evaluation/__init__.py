"""Running a program's rules, and the arithmetics that they run in."""

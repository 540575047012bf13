"""What the paper and its authors published."""

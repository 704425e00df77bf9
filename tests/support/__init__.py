"""What the tests share: slow twins, sample data and ways to run the product."""

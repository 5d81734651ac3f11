"""What a trainer or an evaluator runs: pulls, pushes, steps and publishing."""

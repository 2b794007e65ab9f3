"""What every layer needs: findings, masking, exact JSON and text files."""

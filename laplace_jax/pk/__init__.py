"""The pharmacometric front end."""

"""An agent books a flight and files the expense, all on loopback. Start reading at agent.py."""

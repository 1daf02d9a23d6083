"""The pass over a whole trace that decides whether each call fuses, how it writes and how it is differentiated."""

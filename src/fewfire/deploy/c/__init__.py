"""Writes a plan, and a run's front end and detector, as C99. The fixed parts are in `templates`."""

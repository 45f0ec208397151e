"""Running stages side by side, on devices and on machines. `flows/` schedules them."""

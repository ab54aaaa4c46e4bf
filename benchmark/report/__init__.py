"""Tables: their layout, and the formats that they are written in."""

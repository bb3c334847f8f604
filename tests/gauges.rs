//! The engines' own reports of load, ranks and adapters.

//! The results of a simulation: as JSON, as text, as a page, and request by request as CSV.

mod answers;
mod html;
mod plot;
mod requests;
mod results;
mod table;

pub use html::html;
pub use requests::write_requests;
pub use results::{Report, Traffic};
pub use table::{Table, seconds};

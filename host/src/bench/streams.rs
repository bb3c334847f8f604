//! The memory of an open stream.

use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::load::{Prompts, read_stream};
use super::subject::Subject;
use super::table;
use super::workers::{Stream, Workers};

/// Long enough that the first is still open when the last has begun.
const STREAM: Stream = Stream { chunks: 8, gap_ms: 2000 };
const OPENING_AT_ONCE: usize = 64;

pub async fn run(subject: &Subject, workers: &Workers) -> anyhow::Result<()> {
    table("Open streams, all read whole", &["Streams", "Prompt", "Open at once", "KiB each"]);
    for (count, bytes) in [(800, 1 << 10), (8000, 1 << 10), (800, 48 << 10), (8000, 48 << 10), (8000, 480 << 10)] {
        let router = subject.start(workers, &[]).await?;
        let prompts = Prompts::new(bytes, Some(STREAM));
        let before = router.resident_kib()?;
        let opening = stream::iter(0..count).map(|_| router.client.open(&prompts));
        let open: Vec<_> = opening.buffer_unordered(OPENING_AT_ONCE).try_collect().await?;
        let grown = router.resident_kib()? - before;
        let at_once = router.metric("pointsman_active_requests").await?;
        try_join_all(open.into_iter().map(|response| read_stream(response, STREAM))).await?;
        println!("| {count} | {} KiB | {at_once} | {:.0} |", bytes >> 10, grown / at_once);
    }
    Ok(())
}

//! How much an engine can keep in its prefix cache.

/// No cache is larger, and sums of such sizes stay exact.
const MAX_TOKENS: f64 = 1e12;

/// What one page tells of the size of a prefix cache. [`CacheSize::or`] joins what several pages tell.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CacheSize {
    pub gpu_tokens: Option<u64>,
    pub host: Option<HostCache>,
    /// The engine has no prefix cache.
    pub is_off: bool,
    /// The engine also keeps KV on a disk or another server, and does not say how much.
    pub has_storage: bool,
}

/// The part of a prefix cache that is in host memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HostCache {
    Tokens(u64),
    TimesGpu(f64),
    UnknownSize,
}

/// The value as the size of a cache, if a cache can have that size.
fn tokens(value: f64) -> Option<u64> {
    (1.0..=MAX_TOKENS).contains(&value).then_some(value as u64)
}

impl CacheSize {
    pub(crate) fn on_gpu(size: Option<f64>) -> Self {
        Self { gpu_tokens: size.and_then(tokens), ..Self::default() }
    }

    pub(crate) fn of_blocks(blocks: f64, block_tokens: f64) -> Self {
        Self::on_gpu((blocks > 0.0).then_some(blocks * block_tokens))
    }

    /// A host cache, whatever its size.
    pub(crate) fn on_host(size: Option<f64>) -> Self {
        Self { host: Some(size.and_then(tokens).map_or(HostCache::UnknownSize, HostCache::Tokens)), ..Self::default() }
    }

    /// What `self` says, and `other` where it says nothing. A host cache's size counts for more than the bare
    /// word that there is one.
    pub fn or(self, other: Self) -> Self {
        let host = match self.host {
            None | Some(HostCache::UnknownSize) => other.host.or(self.host),
            sized => sized,
        };
        Self {
            gpu_tokens: self.gpu_tokens.or(other.gpu_tokens),
            host,
            is_off: self.is_off || other.is_off,
            has_storage: self.has_storage || other.has_storage,
        }
    }

    /// The tokens that the cache can keep. None if it is off, or if the size of any tier is unknown.
    ///
    /// In vLLM and SGLang, host memory holds copies of what the GPU has. So the larger tier counts, not their sum.
    pub fn tokens(self) -> Option<u64> {
        if self.is_off || self.has_storage {
            return None;
        }
        let gpu = self.gpu_tokens?;
        let host = match self.host {
            None => 0,
            Some(HostCache::Tokens(host)) => host,
            Some(HostCache::TimesGpu(ratio)) => tokens(gpu as f64 * ratio)?,
            Some(HostCache::UnknownSize) => return None,
        };
        Some(gpu.max(host))
    }

    /// The caches of two ranks as one.
    pub(super) fn plus(self, other: Self) -> Self {
        let host = match (self.host, other.host) {
            (Some(HostCache::Tokens(a)), Some(HostCache::Tokens(b))) => Some(HostCache::Tokens(a + b)),
            (a, b) if a == b => a,
            _ => Some(HostCache::UnknownSize),
        };
        let gpu_tokens = self.gpu_tokens.zip(other.gpu_tokens).map(|(a, b)| a + b);
        Self { gpu_tokens, host, ..self.or(other) }
    }
}

//! The APIs that a request's body can belong to.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Route {
    Chat,
    Completions,
    Responses,
    /// Anthropic's Messages API.
    Messages,
    Embeddings,
    Rerank,
    /// SGLang's native API.
    Generate,
    /// vLLM's tokens-in, tokens-out API.
    TokenGenerate,
    /// Any other route on which the model reads a prompt, such as `/infill` or `/v1/score`.
    OtherPrompt,
    #[default]
    Other,
}

impl Route {
    /// In the order of declaration, so `route as usize` indexes it.
    pub const ALL: [Route; 10] = [
        Route::Chat,
        Route::Completions,
        Route::Responses,
        Route::Messages,
        Route::Embeddings,
        Route::Rerank,
        Route::Generate,
        Route::TokenGenerate,
        Route::OtherPrompt,
        Route::Other,
    ];

    /// The route's usual path.
    pub fn path(self) -> &'static str {
        match self {
            Route::Chat => "/v1/chat/completions",
            Route::Completions => "/v1/completions",
            Route::Responses => "/v1/responses",
            Route::Messages => "/v1/messages",
            Route::Embeddings => "/v1/embeddings",
            Route::Rerank => "/v1/rerank",
            Route::Generate => "/generate",
            Route::TokenGenerate => "/inference/v1/generate",
            Route::OtherPrompt => "/v1/score",
            Route::Other => "/",
        }
    }

    /// Whether the route is one of the APIs that make tokens, of which the gateway knows every field that matters.
    pub fn generates(self) -> bool {
        !matches!(self, Route::Embeddings | Route::Rerank | Route::OtherPrompt | Route::Other)
    }

    /// The route's label in metrics.
    pub fn name(self) -> &'static str {
        match self {
            Route::Chat => "chat",
            Route::Completions => "completions",
            Route::Responses => "responses",
            Route::Messages => "messages",
            Route::Embeddings => "embeddings",
            Route::Rerank => "rerank",
            Route::Generate => "generate",
            Route::TokenGenerate => "token_generate",
            Route::OtherPrompt => "other_prompt",
            Route::Other => "other",
        }
    }
}

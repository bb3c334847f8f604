// The gateway provides these imports.
export default { external: [/^pointsman:/] };

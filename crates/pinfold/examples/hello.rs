//! Runs one command in a fresh sandbox.

#[tokio::main]
async fn main() -> pinfold::Result<()> {
    let sandbox = pinfold::Sandbox::create(pinfold::Spec::new()).await?;
    let output = sandbox.exec(["echo", "hello from inside"]).await?;
    print!("{}", output.stdout_text());
    sandbox.destroy().await
}

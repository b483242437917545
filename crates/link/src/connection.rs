use std::path::Path;

use pinfold_core::{
    Attachment, ByteStream, Change, Command, CommandId, CommandInfo, Connection, Control, FileInfo,
    Import, Result, Stream, async_trait,
};
use pinfold_wire::{FileOp, Request};

use crate::Link;

#[async_trait]
impl Connection for Link {
    async fn spawn(&self, id: &CommandId, command: &Command) -> Result<Attachment> {
        self.follow(Request::Spawn(id.clone(), command.clone()), id, 0).await
    }

    async fn attach(&self, id: &CommandId, offset: u64) -> Result<Attachment> {
        self.follow(Request::Attach(id.clone(), offset), id, offset).await
    }

    async fn control(&self, id: &CommandId, control: Control) -> Result<()> {
        self.order(&Request::Control(id.clone(), control)).await
    }

    async fn commands(&self) -> Result<Vec<CommandInfo>> {
        self.list_commands().await
    }

    async fn stat(&self, path: &Path) -> Result<FileInfo> {
        self.records(FileOp::Stat(path.into())).await?.expect().await
    }

    async fn list(&self, path: &Path) -> Result<Stream<FileInfo>> {
        Ok(self.records(FileOp::List(path.into())).await?.into_stream())
    }

    async fn make_dir(&self, path: &Path) -> Result<()> {
        self.order(&Request::File(FileOp::MakeDir(path.into()))).await
    }

    async fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        self.order(&Request::File(FileOp::Rename(from.into(), to.into()))).await
    }

    async fn copy(&self, from: &Path, to: &Path) -> Result<()> {
        self.order(&Request::File(FileOp::Copy(from.into(), to.into()))).await
    }

    async fn remove(&self, path: &Path, recursive: bool) -> Result<()> {
        self.order(&Request::File(FileOp::Remove(path.into(), recursive))).await
    }

    async fn read(&self, path: &Path) -> Result<ByteStream> {
        self.download(FileOp::Read(path.into())).await
    }

    async fn write(&self, path: &Path, content: ByteStream) -> Result<()> {
        self.upload(FileOp::Write(path.into()), content).await
    }

    async fn read_tree(&self, path: &Path) -> Result<ByteStream> {
        self.download(FileOp::ReadTree(path.into())).await
    }

    async fn write_tree(&self, path: &Path, archive: ByteStream) -> Result<()> {
        self.upload(FileOp::WriteTree(path.into()), archive).await
    }

    async fn export(&self, path: &Path) -> Result<ByteStream> {
        self.download(FileOp::Export(path.into())).await
    }

    async fn import(&self, path: &Path, archive: ByteStream, how: Import) -> Result<()> {
        self.upload(FileOp::Import(path.into(), how), archive).await
    }

    async fn watch(&self, path: &Path, recursive: bool) -> Result<Stream<Change>> {
        let mut records = self.records(FileOp::Watch(path.into(), recursive)).await?;
        records.expect::<()>().await?;
        Ok(records.into_stream())
    }
}
